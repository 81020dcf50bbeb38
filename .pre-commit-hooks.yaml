- id: ckport-check
  name: ckport migrate --check
  description: Fail if a checkpoint in ckport.toml is missing, stale or altered.
  entry: ckport migrate --check
  language: python
  pass_filenames: false
  always_run: true
