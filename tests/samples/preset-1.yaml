version: 1
temperature: 1.25
stop:
- '


  '
logit_bias:
  '7': -2.0
