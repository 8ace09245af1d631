# Take a goal to a verified commit: agree on checks, do sub-goals in worktrees, approve the diff.
# On your own repository: saage run goal "Add a --json flag" --set 'done=Tests pass'
workspace: work/shop # for a copy and for tests; the built-in flow works in the current folder

inputs:
  prompt: {type: string, required: true, description: The goal.}
  done: {default: "", description: "What done means, in plain words. By default, as last time."}
  push: {default: false, description: Push the branch after the merge.}
  remote: {default: origin, description: Where to push.}
  attempts: {default: 3, description: The most tries at each sub-goal.}
  max_concurrency: {default: 4, description: The most sub-goals at once.}
  check_timeout: {default: 30m, description: The limit on one run of the checks.}
  link: {type: array, default: [node_modules], description: Ignored folders that the checks need.}

defaults:
  env: {PYTHONDONTWRITEBYTECODE: "1", PYTHONIOENCODING: utf-8}

workflow:
  - id: example
    type: command
    description: An empty workspace gets an example repository.
    run: |
      [ -z "$(ls -A)" ] || exit 0
      unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
      git init -q
      git config user.name example
      git config user.email example@example.com
      cp -R {{ flow_dir }}/example/. .
      git add .
      git -c commit.gpgsign=false commit -q --no-verify -m "Add prices"

  - id: look
    type: command
    run: "{{ python }} {{ flow_dir }}/delivery.py look {{ remote if push }}"
    schema: {type: object, required: [top, branch, store]}

  - id: links
    type: command
    description: Those of the `link` folders that this repository has, and ignores.
    run: |
      for name in {{ link }}; do
        if [ -e "$name" ] && git check-ignore -q -- "$name"; then printf '%s\n' "$name"; fi
      done

  - id: saved
    type: command
    run: "{{ python }} {{ flow_dir }}/checks.py load {{ results.look.json.store }} {{ done }}"
    schema: {type: object, required: [done]}

  - id: note
    type: assign
    values: {repo: results.look.json, checks: results.saved.json}

  - id: agree
    type: sequence
    when: checks.commands is not defined
    body:
      - id: draft
        type: retry_loop
        action: {id: define, type: agent, skill: define, schema: define/checks.yaml}
        check:
          id: confirm_checks
          type: gate
          prompt: |
            Done means: {{ checks.done }}

            These commands will run, unconfined, for this goal and later ones:
            {% for command in results.define.commands %}
              {{ loop.index }}. {{ command }}
            {%- endfor %}

            Agents may not change: {{ results.define.protect | join(', ') or '(nothing is protected)' }}

            Approve, or reject with a note to have them drafted again.
      - id: adopt
        type: assign
        values: {checks: "dict(results.define, done=checks.done)"}
      - id: save
        type: command
        run: "{{ python }} {{ flow_dir }}/checks.py save {{ repo.store }} {{ checks | tojson }}"

  - id: build
    type: sequence
    description: Nothing in here reaches the workspace until it is approved and verified again.
    worktree:
      link: ["{{ results.links.stdout | lines }}"]
      verify:
        - id: settle
          type: command
          description: Makes a trial commit on the branch as it is now, and checks out that alone.
          run: "{{ python }} {{ flow_dir }}/delivery.py settle {{ repo.top }} {{ proposal }}"
          set: {checked: '^commit=(\w+)'}
        - id: check_commit
          type: command
          timeout: "{{ check_timeout }}"
          run: &all_checks >-
            {{ python }} {{ flow_dir }}/checks.py run {{ checks | tojson }} all
    body:
      - id: survey
        type: command
        timeout: "{{ check_timeout }}"
        run: &survey "{{ python }} {{ flow_dir }}/checks.py survey {{ checks | tojson }}"
        schema: &surveyed {type: object, required: [passing, failing]}

      - {id: plan, type: agent, skill: plan, schema: plan/stages.yaml, max_steps: 40}

      - id: stages
        type: for_each
        over: results.plan.stages
        as: stage
        body:
          - id: resurvey
            type: command
            description: What an earlier stage made pass must stay so.
            when: index > 0
            timeout: "{{ check_timeout }}"
            run: *survey
            schema: *surveyed
          - id: sub_goals
            type: for_each
            over: stage
            as: sub_goal
            max_concurrency: "{{ max_concurrency }}"
            worktree:
              rework: 2
              verify:
                id: check_merged
                type: command
                timeout: "{{ check_timeout }}"
                run: &own_checks >-
                  {{ python }} {{ flow_dir }}/checks.py run {{ checks | tojson }}
                  {{ (results.resurvey | default(results.survey)).json.passing + sub_goal.fixes }}
            body:
              id: attempt
              type: retry_loop
              max_iterations: "{{ attempts }}"
              action:
                id: implement
                type: agent
                skill: implement
                max_steps: 60
                protect: &protected ["{{ checks.protect }}"]
              check:
                - {id: check, type: command, timeout: "{{ check_timeout }}", run: *own_checks}
                - id: change
                  type: command
                  run: "git add -A && git diff --cached --no-color --no-ext-diff HEAD && echo 'ACTION: pass'"
                - {id: review, type: agent, skill: review, max_steps: 30}

      - id: whole
        type: retry_loop
        max_iterations: "{{ attempts }}"
        action:
          id: mend
          type: agent
          when: iteration > 1
          skill: implement
          prompt: Every part of the goal has been done, but not all checks pass. Mend the cause.
          max_steps: 60
          protect: *protected
        check: {id: check_all, type: command, timeout: "{{ check_timeout }}", run: *all_checks}

      - id: offer
        type: command
        run: "{{ python }} {{ flow_dir }}/delivery.py offer {{ repo.top }} {{ results.plan.message }}"
        schema: {type: object, required: [commit, diff]}
      - id: hold
        type: assign
        values: {proposal: results.offer.json.commit}

      - id: deliver
        type: gate
        prompt: |
          {{ results.offer.json.diff }}

          All checks pass. Commit this to {{ repo.branch }}
          {{- ', and push that branch to ' ~ remote if push }}? To see it again: git show {{ proposal }}

  - id: ready
    type: command
    run: "{{ python }} {{ flow_dir }}/delivery.py ready {{ repo.branch }} {{ checked }} {{ proposal }}"

  - {id: merge, type: commit, message: "{{ results.plan.message }}"}

  - id: confirm_commit
    type: command
    description: A commit hook may have changed what was checked.
    run: >-
      git diff --stat --exit-code {{ checked }} {{ results.merge }} ||
      { echo "The commit differs from the one that was checked, so it is not pushed." >&2; exit 1; }
    when: push

  - id: publish
    type: command
    when: push
    timeout: 10m
    env: {GIT_TERMINAL_PROMPT: "0"}
    run: git push -- {{ remote }} {{ results.merge }}:refs/heads/{{ repo.branch }}

outputs:
  commit: results.merge
  branch: repo.branch
  pushed: push
  checks: checks.commands
