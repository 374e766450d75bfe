# A contract for batches like {"image": ..., "label": ...}. Copy it and describe your own fields.
trainer:
  callbacks+:
    - class_path: lightning_guard.Guard
      init_args:
        batch:
          image: {shape: "b 3 h w", dtype: float, range: [0, 1]}
          label: {shape: "b h w", range: [0, 20], allow: [255]}
