# Socher et al. 2013: phrases from film reviews. Its test labels are not public, so runs report validation only.
path: stanfordnlp/sst2
text: sentence|text
max_length: 128
