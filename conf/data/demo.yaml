# 300 short texts on four topics, model-written and model-labelled.
path: ${packaged:data/demo}
