# Keeps long text at an even level of surprise.
version: 1
temperature: 1
top_p: 1
top_k: 0
mirostat: true
mirostat_tau: 4
