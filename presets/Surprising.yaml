# Often passes over the obvious next word.
version: 1
temperature: 0.9
top_p: 1
top_k: 0
min_p: 0.03
xtc_probability: 0.4
dry_multiplier: 0.8
