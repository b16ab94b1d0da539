# Plain text, cut into blocks of max_length tokens. Set data.path.
task: text
