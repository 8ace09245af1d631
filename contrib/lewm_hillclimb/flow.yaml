# Raise LeWorldModel's success rate on the cube task, with a critic before each long training.
# saage run contrib/lewm_hillclimb --set repo=~/le-wm
workspace: "{{ repo }}"

inputs:
  repo: {default: work/le-wm, description: The path of your LeWorldModel checkout.}
  train_epochs: {default: 10, description: The same for every experiment.}
  target_success: {type: number, default: 74, description: Stop at this success rate.}
  stablewm_home: {default: "", description: "By default $STABLEWM_HOME, or else ~/.stable-wm."}
  rounds: {default: 8, description: The most rounds of the climb.}
  candidates: {default: 1, description: "Experiments in each round, at once."}
  min_gain: {type: number, default: 2, description: A gain must exceed this many points.}
  gpus: {default: 1, description: For each training or evaluation.}
  train_timeout: {default: 24h, description: The limit on each training or evaluation.}
  ideas: {default: "", description: Text that steers the proposer.}
  confirm_seed: {type: integer, description: Also score the baseline and the winner on this seed.}

workflow:
  - id: prepare
    type: command
    run: "{{ python }} {{ flow_dir }}/checkpoints.py prepare {{ stablewm_home }} {{ run.id }}"
    set: {home: '^home=(.+)', family: '^family=(.+)'}

  - id: climb
    type: hill_climb
    metric: success_rate
    target: "{{ target_success }}"
    max_iterations: "{{ rounds }}"
    candidates: "{{ candidates }}"
    min_delta: "{{ min_gain }}"
    # The last glob keeps a local module from standing in for the simulator.
    protect: &evaluator [/eval.py, /config/eval/, /stable_worldmodel*]

    propose:
      id: vetted
      type: retry_loop
      max_iterations: 2
      action: {id: propose, type: agent, skill: propose, max_steps: 40, protect: *evaluator}
      check:
        - id: change
          type: command
          description: Shows the change, unless it is empty or does not compile.
          run: |
            git add -A
            if git diff --cached --quiet HEAD; then echo "No file was changed." >&2; exit 1; fi
            list=$(git rev-parse --git-path changed-files)
            git diff --cached --name-only --relative --diff-filter=d -z HEAD -- '*.py' > "$list"
            xargs -0 -I FILE {{ python }} -m py_compile FILE < "$list"
            git diff --cached --no-color --no-ext-diff HEAD
            echo "ACTION: pass"
        - {id: critic, type: agent, skill: critic}

    evaluate:
      - id: train
        type: command
        gpus: "{{ gpus }}"
        timeout: "{{ train_timeout }}"
        env: &home {STABLEWM_HOME: "{{ home }}"}
        run: |
          name=$({{ python }} {{ flow_dir }}/checkpoints.py fresh {{ family }} {{ iteration }})
          {{ python }} train.py data=ogb output_model_name="$name" subdir="$name" \
            trainer.max_epochs={{ train_epochs }} wandb.enabled=False
          printf '\ntrained=%s\n' "$name"
        set: {trained: '^trained=(.+)'}
      - id: baseline_again
        type: command
        description: Only the baseline's own code can load its weights, so this cannot wait.
        when: confirm_seed is defined and iteration == 0
        gpus: "{{ gpus }}"
        timeout: "{{ train_timeout }}"
        env: *home
        run: &on_another_seed >-
          {{ python }} eval.py --config-name=cube.yaml
          policy={{ trained }}/weights_epoch_{{ train_epochs }}.pt solver.n_steps=10
          seed={{ confirm_seed }}
        set: {baseline_on_seed: &rate "'success_rate': (?:np\\.float\\d+\\()?([-+.\\w]+)"}
      - id: score
        type: command
        gpus: "{{ gpus }}"
        timeout: "{{ train_timeout }}"
        env: *home
        run: >-
          {{ python }} eval.py --config-name=cube.yaml
          policy={{ trained }}/weights_epoch_{{ train_epochs }}.pt solver.n_steps=10
        set: {success_rate: *rate}

    holdout:
      id: winner_again
      type: command
      when: confirm_seed is defined
      gpus: "{{ gpus }}"
      timeout: "{{ train_timeout }}"
      env: *home
      run: *on_another_seed
      set: {winner_on_seed: *rate}

  - id: tidy
    type: command
    description: Deletes this run's checkpoints, except the winner's.
    env: *home
    run: "{{ python }} {{ flow_dir }}/checkpoints.py keep {{ family }} {{ trained }}"

outputs:
  baseline: results.climb.baseline
  best: results.climb.best
  reached_target: results.climb.best >= target_success
  checkpoint: home ~ '/checkpoints/' ~ trained ~ '/weights_epoch_' ~ train_epochs ~ '.pt'
  baseline_on_seed: baseline_on_seed | default(none)
  winner_on_seed: winner_on_seed | default(none)
