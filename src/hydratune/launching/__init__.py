"""How a job's processes start, find their places and end."""
