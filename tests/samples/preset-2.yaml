version: 2
system_prompt: 'Answer in verse.

  Keep it short.'
temperature: 1.1
