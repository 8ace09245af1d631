workspace: standin
set: {stablewm_home: ../stablewm, train_epochs: 2, gpus: 0}

replies:
  propose:
    - calls: [{edit_file: {path: config/train/lewm.yaml, old: "5e-5", new: "1e-5"}}]
    - Lowered lr from 5e-5 to 1e-5.
    - calls: [{edit_file: {path: config/train/lewm.yaml, old: "5e-5", new: "5e-1"}}]
    - Raised lr from 5e-5 to 2e-4.
    - calls: [{edit_file: {path: config/train/lewm.yaml, old: "5e-1", new: "2e-4"}}]
    - Raised lr from 5e-5 to 2e-4.
  critic:
    - "ACTION: pass"
    - "The file says 5e-1, not 2e-4. ACTION: fail"
    - "ACTION: pass"

expect:
  outputs: {baseline: 62, best: 77, reached_target: true}
  files: {config/train/lewm.yaml: 'lr: 2e-4'}
