defaults:
  - eval_schema
  - command
  - _self_

hydra:
  run:
    dir: .
  help:
    template: |
      Score a run's model on its test split, or on other rows:
        python -m experiments.eval run=outputs/DATE/TIME [data.path=FILE] [output=scores.json]

      The data keys are the run's own unless you give them.

      $CONFIG
      ${hydra.help.footer}
