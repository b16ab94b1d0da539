name: openai-community/gpt2
