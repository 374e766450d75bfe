# A compiled model under DDP. The job ends, with a report, if no rank makes a step for 20 minutes.
trainer:
  strategy: ddp
  callbacks+:
    - class_path: lightning_guard.Guard
    - class_path: lightning_guard.CompileGuard
      init_args:
        action: auto # Or warn, or disable.
    - class_path: lightning_guard.RankGuard
      init_args:
        timeout: 1200
