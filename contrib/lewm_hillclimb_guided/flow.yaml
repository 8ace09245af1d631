# Climb on LeWorldModel by trying your own ideas first, and confirm the winner on another seed.
# saage run contrib/lewm_hillclimb_guided --set repo=~/le-wm --set ideas_file=ideas.md
workspace: "{{ repo }}"

inputs:
  repo: {default: work/le-wm, description: The path of your LeWorldModel checkout.}
  ideas_file: {default: ideas.md, description: "Absolute, or from the checkout."}
  confirm_seed: {default: 1234, description: Any but the seed in config/eval/cube.yaml.}
  train_epochs: {default: 10, description: The same for every experiment.}
  target_success: {type: number, default: 74, description: Stop at this success rate.}
  stablewm_home: {default: "", description: "By default $STABLEWM_HOME, or else ~/.stable-wm."}
  rounds: {default: 8, description: The most rounds of the climb.}
  candidates: {default: 1, description: "Experiments in each round, at once."}
  min_gain: {type: number, default: 2, description: A gain must exceed this many points.}
  gpus: {default: 1, description: For each training or evaluation.}
  train_timeout: {default: 24h, description: The limit on each training or evaluation.}

workflow:
  - id: read_ideas
    type: command
    run: |
      if ! grep -qs '[[:alnum:]]' -- {{ ideas_file }}; then
        printf 'No ideas in %s. Write some there, or set ideas_file.\n' {{ ideas_file }} >&2
        exit 1
      fi
      if grep -qsE '^seed: *{{ confirm_seed }}([^0-9]|$)' config/eval/cube.yaml; then
        echo "The climb itself uses seed {{ confirm_seed }}. Set another confirm_seed." >&2
        exit 1
      fi
      cat -- {{ ideas_file }}

  - id: search
    type: flow
    flow: ../lewm_hillclimb
    with:
      ideas: "{{ results.read_ideas.stdout }}"
      confirm_seed: "{{ confirm_seed }}"
      train_epochs: "{{ train_epochs }}"
      target_success: "{{ target_success }}"
      stablewm_home: "{{ stablewm_home }}"
      rounds: "{{ rounds }}"
      candidates: "{{ candidates }}"
      min_gain: "{{ min_gain }}"
      gpus: "{{ gpus }}"
      train_timeout: "{{ train_timeout }}"

outputs:
  baseline: results.search.baseline
  best: results.search.best
  baseline_on_seed: results.search.baseline_on_seed
  winner_on_seed: results.search.winner_on_seed
  confirmed: >-
    results.search.best > results.search.baseline
    and results.search.winner_on_seed > results.search.baseline_on_seed + min_gain
  reached_target: results.search.winner_on_seed >= target_success
  checkpoint: results.search.checkpoint
