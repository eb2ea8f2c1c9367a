version: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct
context: 2048
lora: [owner/adapter:0.5]
port: 7861
auth:
  - owner:first password
share: false
temperature: 0.5
stop: ["\n\n"]
