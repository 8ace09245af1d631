type: object
required: [findings]
properties:
  findings:
    type: array
    items:
      type: object
      required: [file, line, severity, problem, fix]
      properties:
        file: {type: string}
        line: {type: integer}
        severity: {enum: [high, medium, low]}
        problem: {type: string}
        fix: {type: string}
