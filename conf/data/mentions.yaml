# Short mentions, each with the id of the entity that it names. Set data.path.
task: classification
text: mention
label: entity_id
max_length: 128
