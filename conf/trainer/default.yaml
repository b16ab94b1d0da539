# The schema's defaults: three epochs of AdamW, with linear decay after a warm-up.
