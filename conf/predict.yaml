defaults:
  - predict_schema
  - command
  - _self_

hydra:
  run:
    dir: .
  help:
    template: |
      Write labels and probabilities, or generated answers, in input order:
        python -m experiments.predict run=outputs/DATE/TIME input=FILE output=FILE
        python -m experiments.predict run=outputs/DATE/TIME text="A fine film"

      The data keys are the run's own unless you give them.

      $CONFIG
      ${hydra.help.footer}
