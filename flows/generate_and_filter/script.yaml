set: {count: 5}

replies:
  generate:
    json:
      headlines:
        - Run only the tests that a change affects
        - This one trick makes CI instant
        - Everything that we learnt about caching dependencies and choosing tests in CI
        - How we cut CI from 40 minutes to 9
        - how we cut CI from 40 minutes to 9
  # Items run at once, so each reply names its item. The third is too long, and the fifth a repeat.
  score_each[0]/score: {json: {reason: True and specific., score: 7}}
  score_each[1]/score: {json: {reason: Nine minutes is not instant., score: 2}}
  score_each[3]/score: {json: {reason: It leads with the result., score: 9}}

expect:
  outputs:
    headlines: [How we cut CI from 40 minutes to 9, Run only the tests that a change affects]
  files: {headlines-test.md: 2 of 4 headlines kept}
