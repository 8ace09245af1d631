replies:
  scene:
    - The supply boat left flour, oil and one envelope. "To the Sea," it said, "care of the Light."
    - Maren read it aloud from the gallery. It asked, politely, for the return of a girl.
    - She rowed to the mainland with the letter in her boot, and knocked at the sender's door.
  twist:
    - The handwriting was her mother's, and the ink was fresh.
    - The girl had gone to the Light thirty years ago, and had never written home.
    - '"So it answers," said her mother, and put the kettle on.'
  review: |
    The letter carries the whole story, and "So it answers" lands. The middle scene is rushed:
    let us hear Maren hesitate before she reads.

    SCORE: 8

expect:
  shared: {step_metrics: {chapters: {iterations: 3, exit_reason: max_iterations}}}
  outputs: {score: 8}
  files: {story-test.md: '(?s)supply boat.*ink was fresh.*kettle on\.\n\n## Review'}
