# Hydra's own settings, shared by every command.
hydra:
  # Hydra would write .hydra/ and a log into a folder before we can check that it is free. run.json has the settings.
  output_subdir: null
  job_logging:
    handlers:
      console: {stream: "ext://sys.stderr"}
      file: {filename: /dev/null}
    formatters:
      simple: {format: "%(message)s"}
    root: {level: WARNING, handlers: [console]}
    loggers:
      hydratune: {level: INFO}
  hydra_logging:
    formatters:
      simple: {format: "%(message)s"}
    handlers:
      console: {stream: "ext://sys.stderr"}
    root: {level: WARNING}
    loggers:
      hydra: {level: INFO}
      hydratune: {level: INFO}
  help:
    app_name: hydratune
    footer: "Every key is explained in docs/configuration.md. Hydra's own flags: --hydra-help."
