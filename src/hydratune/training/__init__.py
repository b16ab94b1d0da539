"""One rank's part in a run, whatever the backend: its plan, the loop, scoring, the result and the upload."""
