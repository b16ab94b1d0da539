defaults:
  - train_schema
  - command
  - _self_
  - data: demo
  - model: bert
  - trainer: default
  - hardware: single
  - profiler: none
  - experiment: null
  - override hydra/sweeper: grid

hydra:
  # These imply -m. Without it, Hydra would ignore a launcher and train on the login node.
  mode: ${oc.select:hydra.launcher.mode,${oc.select:hydra.sweeper.mode,null}}
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}-sweep
  help:
    header: |
      train fine-tunes a model, inspect_data shows what it would read, and fetch downloads it. For example:
        python -m experiments.train data=imdb model=bert
        python -m experiments.inspect_data data=table data.path=reviews.csv data.text=review data.label=stars
        python -m experiments.train resume=outputs/DATE/TIME
