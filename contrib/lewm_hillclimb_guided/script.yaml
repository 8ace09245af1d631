workspace: ../lewm_hillclimb/standin
set: {stablewm_home: ../stablewm, train_epochs: 2, gpus: 0}

replies:
  propose:
    - calls: [{edit_file: {path: config/train/lewm.yaml, old: "5e-5", new: "2e-4"}}]
    - Raised lr from 5e-5 to 2e-4, the owner's first idea.
  critic: "ACTION: pass"

expect:
  outputs: {best: 77, baseline_on_seed: 60, winner_on_seed: 75, confirmed: true}
  files: {config/train/lewm.yaml: 'lr: 2e-4'}
