# Varied prose, with a floor under unlikely tokens and a brake on loops.
version: 1
temperature: 1.1
top_p: 1
top_k: 0
min_p: 0.06
dry_multiplier: 0.8
