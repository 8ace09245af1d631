# Improve a number that a command prints, in any repository: only real, reviewed gains are kept.
# saage run optimize "make it faster" --set run='python bench.py' --set metric=seconds --set goal=min
workspace: work/primes # for a copy and for tests; the built-in flow works in the current folder

inputs:
  prompt: {type: string, required: true, description: "What to improve, and what must stay as it is."}
  run: {type: string, required: true, description: The command that prints the metric.}
  metric: {type: string, required: true, description: "The name that it prints, such as seconds."}
  goal: {choices: [max, min], default: max, description: Whether to raise or lower the metric.}
  check: {default: "", description: "A command that every change must pass, such as the tests."}
  rounds: {type: integer, default: null, description: "The most rounds: 10, or no limit with a duration."}
  duration: {type: string, default: null, description: "Stop after this long, such as 8h."}
  target: {type: number, default: null, description: Stop at this score.}
  candidates: {default: 1, description: Experiments at once. More can disturb timings.}
  repeats: {type: integer, default: null, description: Runs on which a gain must hold; by default chosen from the noise.}
  explore: {default: 0.5, description: "When gains stop, the share that builds on near misses."}
  protect: {type: array, default: [], description: 'More globs to protect; "!/path" unprotects a file.'}
  link: {type: array, default: [], description: Ignored files or folders that the commands need.}
  writable: {type: array, default: [], description: Linked paths that the commands write to.}
  hide: {type: array, default: [], description: Paths that no experiment can read.}
  keep: {type: array, default: [], description: "Globs of the winner's ignored outputs to bring back."}
  run_timeout: {type: string, default: null, description: "The limit on one run of an experiment; by default ten times the first, and a minute at least."}
  check_timeout: {default: 30m, description: The limit on one run of the check.}
  max_steps: {default: 100, description: The most model calls for each proposal or review.}

defaults:
  max_steps: "{{ max_steps }}"
  env: {OPTIMIZE_LINK: "{{ link | tojson }}"}

workflow:
  - id: example
    type: command
    description: An empty workspace gets the example project.
    run: '[ -n "$(ls -A)" ] || cp {{ flow_dir }}/example/*.py .'

  - id: links
    type: command
    description: The usual folders of data and packages, where git ignores them.
    run: |
      for name in data dataset datasets node_modules; do
        if [ -e $name ] && git check-ignore -q $name 2>/dev/null; then echo $name; fi
      done

  - id: survey
    type: sequence
    description: Tries the commands on a copy, before any model is called.
    worktree: {merge: false, link: &links ["{{ results.links.stdout | lines }}", "{{ link }}"]}
    body:
      - {id: start, type: assign, values: {samples: "[]"}}
      - id: noise
        type: counting_loop
        description: Five runs, or as few as two if they take over a minute in all.
        max_iterations: "{{ 1 if repeats else 5 }}"
        exit_when: len(samples) > 1 and samples | sum(attribute='seconds') > 60
        body:
          - id: sample
            type: command
            run: '"$SAAGE_PYTHON" {{ flow_dir }}/measure.py sample {{ run }} {{ metric }} {{ samples[:1] | tojson }}'
            schema: {type: object, required: [score, unit, count, seconds]}
          - {id: note, type: assign, values: {samples: "samples + [results.sample.json]"}}
      - id: first_check
        type: command
        when: check
        timeout: "{{ check_timeout }}"
        run: '"$SAAGE_PYTHON" {{ flow_dir }}/measure.py check {{ check }}'
      - id: plan
        type: command
        run: >-
          "$SAAGE_PYTHON" {{ flow_dir }}/plan.py {{ samples | tojson }} {{ run }} {{ check }}
        schema: {type: object, required: [protect, exposed, repeats, timeout]}

  - id: choose
    type: assign
    values:
      protected: results.plan.json.protect + protect
      chosen_repeats: repeats or results.plan.json.repeats

  - id: climb
    type: hill_climb
    metric: score
    goal: "{{ goal }}"
    max_iterations: "{{ rounds }}"
    duration: "{{ duration }}"
    target: "{{ target }}"
    candidates: "{{ candidates }}"
    repeats: "{{ chosen_repeats }}"
    explore: "{{ explore }}"
    protect: ["{{ protected }}"]
    link: *links
    writable: ["{{ writable }}"]
    hide: ["{{ hide }}"]
    keep: ["{{ keep }}"]
    propose: {id: improve, type: agent, skill: improve}
    evaluate:
      - id: tests
        type: command
        when: check and repeat == 1
        timeout: "{{ check_timeout }}"
        worktree: {merge: false}  # so that it warms no cache for the first repeat alone
        run: '"$SAAGE_PYTHON" {{ flow_dir }}/measure.py run {{ check }}'
      - id: measure
        type: command
        timeout: "{{ run_timeout or results.plan.json.timeout }}"
        run: '"$SAAGE_PYTHON" {{ flow_dir }}/measure.py score {{ run }} {{ metric }} {{ samples[0] | tojson }}'
        set: {score: '^score=(\S+)$'}
    # A candidate could have written the AGENTS.md that the reviewer would be given.
    verify: {id: review, type: agent, skill: review, instructions: false}

outputs:
  metric: metric ~ (' (' ~ samples[0].unit ~ ')' if samples[0].unit else '')
  baseline: results.climb.baseline
  best: results.climb.best
  commit: results.climb.commit
  repeats: chosen_repeats
  protected: protected
  guarded_only_by_review: results.plan.json.exposed
