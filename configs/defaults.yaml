# The whole pack. `callbacks+` adds to the callbacks of earlier config files; `callbacks` would replace them.
trainer:
  callbacks+:
    - class_path: lightning_guard.Guard
