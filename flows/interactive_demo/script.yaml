replies:
  interview:
    - calls: [{ask_user: {prompt: What would you like to have built?}}]
    - calls: [{ask_user: {prompt: How will you know that it is done?}}]
    - |-
      # Nightly backup

      ## Goal
      Back up the orders database every night.

      ## Done when
      Last night's backup restores on a fresh machine.

      ## Open questions
      How long must backups be kept?

answers:
  - A nightly backup of the orders database.
  - When I can restore last night's on a fresh machine.

expect:
  files: {brief-test.md: '(?s)^# Nightly backup.*## Done when'}
