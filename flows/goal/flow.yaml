# Take a goal to a verified commit: agree on checks and a plan, do it in worktrees, approve the diff.
# On your own repository: saage run goal "Add a --json flag" --set 'done=Tests pass'
workspace: work/shop # for a copy and for tests; the built-in flow works in the current folder

inputs:
  prompt: {type: string, required: true, description: The goal.}
  done: {default: "", description: "What done means, in plain words. By default, as last time."}
  push: {default: false, description: Push the branch after the merge.}
  remote: {default: origin, description: Where to push.}
  team: {type: array, default: [], description: "Engineers, each {name, description, model, provider or uses}."}
  reviewers: {type: array, default: [], description: "Reviewers, in the same form as team. All must approve the work."}
  review_plan: {default: true, description: Wait for your approval of the plan.}
  rounds: {default: 5, description: "The most drafts of the checks, of the plan and of the diff."}
  attempts: {default: 3, description: The most tries at each sub-goal.}
  reworks: {default: 2, description: How often a sub-goal is redone after a conflict.}
  max_steps: {default: 100, description: The most model calls in each try.}
  max_concurrency: {default: 4, description: The most sub-goals at once.}
  check_timeout: {default: 30m, description: The limit on one run of the checks.}
  push_timeout: {default: 10m, description: The limit on the push.}
  by_products:
    type: array
    default: [.coverage, .coverage.*, htmlcov/, .nyc_output/, .tox/, .nox/, "*.egg-info/", nohup.out]
    description: Globs of new files that are never committed, in addition to those that the checks create.
  link: {type: array, default: [node_modules], description: Ignored folders that the checks need.}

defaults:
  env: {PYTHONDONTWRITEBYTECODE: "1", PYTHONIOENCODING: utf-8}
  max_steps: "{{ max_steps }}"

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
      cp {{ flow_dir }}/example/*.py .
      git add .
      git -c commit.gpgsign=false commit -q --no-verify -m "Add prices"

  - id: look
    type: command
    run: "{{ python }} {{ flow_dir }}/delivery.py look {{ remote if push }}"
    schema: {type: object, required: [top, branch, store]}

  - id: links
    type: command
    description: Finds the `link` folders that exist and that git ignores.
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
    values: {repo: results.look.json, checks: results.saved.json, engineers: "team | map(attribute='name') | list"}

  - id: agree
    type: sequence
    when: checks.commands is not defined
    body:
      - id: draft
        type: retry_loop
        max_iterations: "{{ rounds }}"
        stop_on_failure: true
        action:
          id: define
          type: agent
          skill: define
          schema: schemas/checks.yaml
          worktree: {merge: false, link: &links ["{{ results.links.stdout | lines }}"]}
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
            {%- if results.define.remarks | default('') %}

            Their author adds: {{ results.define.remarks }}
            {%- endif %}

            Reject with a note to have them drafted again, or with none to stop.
      - id: adopt
        type: assign
        values: {checks: "dict(done=checks.done, commands=results.define.commands, protect=results.define.protect)"}
      - id: save
        type: command
        run: "{{ python }} {{ flow_dir }}/checks.py save {{ repo.store }} {{ checks | tojson }}"

  - id: build
    type: sequence
    description: Nothing in here reaches the workspace until it is approved and verified again.
    worktree:
      link: *links
      verify:
        - id: settle
          type: command
          description: Makes a trial commit on the branch as it is now, and checks out only that.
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

      - &planner {id: plan, type: agent, skill: plan, schema: schemas/plan.yaml, worktree: {merge: false}}
      - {id: first_plan, type: assign, values: {planned: results.plan, plan_notes: "[]"}}
      - id: planning
        type: retry_loop
        when: review_plan
        max_iterations: "{{ rounds }}"
        stop_on_failure: true
        action:
          id: revise_plan
          type: sequence
          when: iteration > 1
          body:
            - <<: *planner
              id: replan
              continues: plan
              prompt: The owner has sent your plan back. Follow their note, and give the whole plan again.
            - id: new_plan
              type: assign
              values: {planned: results.replan, plan_notes: "plan_notes + [results.confirm_plan.note]"}
        check:
          id: confirm_plan
          type: gate
          prompt: |
            The plan for: {{ planned.message.splitlines()[0] }}
            {%- for stage in planned.stages %}{% set number = loop.index %}

            Stage {{ number }}{{ ', all at once' if len(stage) > 1 }}:
            {%- for sub_goal in stage %}
              {{ number }}.{{ loop.index }} {{ sub_goal.task | trim | indent(6) }}
              {%- if engineers %}
                  For: {{ sub_goal.member if sub_goal.member | default('') in engineers else engineers[0] }}
              {%- endif %}
              {%- for check in sub_goal.fixes %}
                  Makes this pass: {{ checks.commands[check - 1] | default(check) }}
              {%- endfor %}
            {%- endfor %}
            {%- endfor %}
            {%- if planned.remarks | default('') %}

            The planner adds: {{ planned.remarks }}
            {%- endif %}

            Approve to start; a note goes to the agents.
            Reject with a note to have it planned again, or with none to stop.
      - id: agreed
        type: assign
        values:
          plan_notes: "(plan_notes + [results.confirm_plan.note | default('')]) | select | list"
          diff_notes: "[]"
          message: planned.message

      - id: stages
        type: for_each
        over: planned.stages
        as: stage
        body:
          - id: resurvey
            type: command
            description: Checks that an earlier stage fixed must keep passing.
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
              rework: "{{ reworks }}"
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
                team: team
                member: "{{ sub_goal.member if sub_goal.member | default('') in engineers else engineers | first | default('') }}"
                protect: &protected ["{{ checks.protect }}"]
              check:
                - id: change
                  type: command
                  run: &change >-
                    {{ python }} {{ flow_dir }}/checks.py change {{ by_products }}
                    {{ results.survey.json.by_products | default([]) }}
                - {id: check, type: command, timeout: "{{ check_timeout }}", run: *own_checks}
                - &reviews
                  id: reviews
                  type: for_each
                  over: "reviewers or [{'name': ''}]"
                  as: reviewer
                  max_concurrency: "{{ max_concurrency }}"
                  body: &review
                    id: review
                    type: agent
                    skill: review
                    team: reviewers
                    member: "{{ reviewer.name }}"
                    max_hand_offs: 0
                    worktree: {merge: false}

      - {id: last_survey, type: command, timeout: "{{ check_timeout }}", run: *survey, schema: *surveyed}
      - id: gather
        type: assign
        values:
          reports: results.stages | map(attribute='result') | flatten | list
          failing: results.last_survey.json.failing

      - id: offers
        type: retry_loop
        max_iterations: "{{ rounds }}"
        stop_on_failure: true
        action:
          - id: sent_back
            type: assign
            when: iteration > 1
            values: {diff_notes: "diff_notes + [results.deliver.note]", earlier: proposal}
          - id: whole
            type: retry_loop
            when: failing or diff_notes
            max_iterations: "{{ attempts }}"
            action:
              id: mend
              type: agent
              skill: implement
              team: team
              member: "{{ engineers | first | default('') }}"
              protect: *protected
              set: {new_message: {regex: '(?s)<commit-message>(.+?)</commit-message>', default: ""}}
              prompt: |
                Others have done the goal in parts. Their work is uncommitted here: see `git status`.
                {% for each in reports %}
                <task>{{ each.item.task }}</task>
                <report>{{ each.result }}</report>
                {% endfor %}
                {%- for each in failing %}
                With all parts in place, `{{ each.command }}` failed. Fix the cause:
                {{ each.output }}
                {% endfor %}
                When the owner rejects the diff, their note comes as feedback. Do what it asks, even
                where that departs from the goal's first wording. If it is a question, answer it.

                The commit message was planned as below. If it no longer fits, or the owner wants
                another, end your answer with the new one between the same tags.
                <commit-message>{{ planned.message }}</commit-message>
            check:
              - {id: reword, type: assign, values: {message: (new_message or message) | string}}
              - {id: change_all, type: command, run: *change}
              - {id: check_all, type: command, timeout: "{{ check_timeout }}", run: *all_checks}
              - {<<: *reviews, id: reviews_of_all, body: {<<: *review, id: review_all}}
          - id: offer
            type: command
            run: >-
              {{ python }} {{ flow_dir }}/delivery.py offer {{ repo.top }} {{ message }}
              {{ earlier if diff_notes }}
            schema: {type: object, required: [commit, diff]}
          - id: hold
            type: assign
            values: {proposal: results.offer.json.commit}
        check:
          id: deliver
          type: gate
          prompt: |
            {{ results.offer.json.diff }}
            What the agents report:
            {%- for each in reports %}

            - {{ each.result | trim | indent(2) }}
            {%- endfor %}
            {%- if results.mend is defined %}

            - Since then: {{ results.mend | trim | indent(2) }}
            {%- endif %}

            To see it again: git show {{ proposal[:12] }}
            {%- if diff_notes %}
            What has changed since your note: git diff {{ earlier[:12] }} {{ proposal[:12] }}
            {%- endif %}

            All checks pass. Commit this to {{ repo.branch }}
            {{- ', and push that branch to ' ~ remote if push }}?
            Reject with a note to send it back to the agents, or with none to stop.

  - id: ready
    type: command
    run: "{{ python }} {{ flow_dir }}/delivery.py ready {{ repo.branch }} {{ checked }} {{ proposal }}"

  - id: merge
    type: commit
    timeout: "{{ check_timeout }}"
    message: "{{ message | default(results.plan.message) }}"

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
    timeout: "{{ push_timeout }}"
    env: {GIT_TERMINAL_PROMPT: "0"}
    run: git push -- {{ remote }} {{ results.merge }}:refs/heads/{{ repo.branch }}

outputs:
  commit: results.merge
  branch: repo.branch
  pushed: push
  checks: checks.commands
