# Drop bad steps and go on, on one device or under DDP.
trainer:
  callbacks+:
    - class_path: lightning_guard.Guard
      init_args:
        on_fault: skip
        max_skips: 10
