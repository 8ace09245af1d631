set: {repeats: 1}

replies:
  climb[1]/edit:
    - calls:
        - edit_file:
            path: route/skill.md
            old: Answer with
            new: |-
              Route by cause, not by subject. A page that fails is for engineering, and a change
              that the customer did not make is for security, even if money is involved.
              Answer with
    - Route by cause, not by subject.
  climb[0]/answers[0]/answer: billing
  climb[0]/answers[1]/answer: engineering
  climb[0]/answers[2]/answer: billing
  climb[0]/answers[3]/answer: billing
  climb[1]/answers[0]/answer: billing
  climb[1]/answers[1]/answer: engineering
  climb[1]/answers[2]/answer: engineering
  climb[1]/answers[3]/answer: security
  new_answers[0]/new_answer: engineering
  new_answers[1]/new_answer: security

expect:
  outputs: {baseline: 0.5, best: 1, held_out: 1}
  files: {route/skill.md: Route by cause}
