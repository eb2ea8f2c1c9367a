# For code, sums and facts.
version: 1
temperature: 0.25
min_p: 0.1
