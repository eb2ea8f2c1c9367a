# Always the likeliest token: repeatable, and the best case for speculation.
version: 1
temperature: 0
