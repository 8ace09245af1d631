# Submit a job, capture its id, and poll it until it ends or a time limit passes.
# With Slurm: --set 'submit=sbatch train.sh' --set 'status=scontrol show job "$JOB_ID"'
workspace: work # for a copy and for tests; the built-in flow works in the current folder

inputs:
  submit:
    description: A command that submits the job and prints its id, as in "job 42".
    default: sh "$FLOW_DIR/scheduler.sh" submit
  status:
    description: A command that describes the job $JOB_ID.
    default: sh "$FLOW_DIR/scheduler.sh" status "$JOB_ID"
  interval: {default: 5s, description: The wait between polls.}
  max_wait: {default: 10m, description: When to give up.}

workflow:
  - id: submit_job
    type: command
    run: "{{ submit | raw }}"
    env: {FLOW_DIR: "{{ flow_dir }}"}
    set: {job_id: '(?i)\bjob(?:[ _-]?id)?[\s:=<#]+([\w.-]*\d\w*)'}

  - id: wait
    type: polling_loop
    interval_seconds: "{{ interval }}"
    max_wait_seconds: "{{ max_wait }}"
    poll:
      id: poll
      type: command
      run: "{{ status | raw }}"
      env: {FLOW_DIR: "{{ flow_dir }}", JOB_ID: "{{ job_id }}"}
    status: {id: classify, type: agent, skill: classify}

outputs: {job_id: job_id, polls: step_metrics.wait.iterations, last: results.poll.stdout | trim}
