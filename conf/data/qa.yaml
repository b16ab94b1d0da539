# Prompts with answers. By default GSM8K (Cobbe et al. 2021).
path: openai/gsm8k
name: main
task: qa
prompt: question|prompt
answer: answer
