replies:
  drafts[0]/draft: v1 closes on 1 March.
  drafts[1]/draft: Thank you for building on v1. We will say goodbye to it on 1 March.
  drafts[2]/draft: Move off the v1 API before 1 March. After that day, its requests will fail.
  drafts[3]/draft: So that we can maintain one API well, v1 closes on 1 March. Please move before then.
  rounds[1]/matches[0]/judge: {json: {reason: B is less abrupt., winner: B}}
  rounds[1]/matches[1]/judge: {json: {reason: A starts with the action., winner: A}}
  rounds[2]/matches[0]/judge: {json: {reason: Only A says what to do., winner: A}}

expect:
  shared: {step_metrics: {rounds: {iterations: 2}}}
  outputs: {winner: "Move off the v1 API before 1 March. After that day, its requests will fail."}
  files: {winner-test.md: ^Move off}
