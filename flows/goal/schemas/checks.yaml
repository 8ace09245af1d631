type: object
required: [commands, protect]
additionalProperties: false
properties:
  commands:
    type: array
    minItems: 1
    maxItems: 12
    # One line of visible ASCII, so that a person reads all that will run.
    items: &visible {type: string, maxLength: 400, pattern: '^[!-~][ -~]*$'}
  protect: {type: array, maxItems: 30, items: *visible}
  remarks: {type: string, pattern: '^[^\x00-\x1f\x7f-\x9f]*$'}
