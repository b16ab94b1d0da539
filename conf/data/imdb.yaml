# Maas et al. 2011: film reviews, negative or positive.
path: stanfordnlp/imdb
