set: {interval: 100ms}

replies:
  classify:
    - "The job is waiting for resources.\nACTION: running"
    - "The job is running.\nACTION: running"
    - "The job ended with exit code 0.\nACTION: complete"

expect:
  outputs: {job_id: 1001, polls: 3, last: "JobId=1001 JobState=COMPLETED ExitCode=0:0"}
