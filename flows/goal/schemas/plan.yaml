type: object
required: [stages, message]
properties:
  stages:
    type: array
    minItems: 1
    items:
      type: array
      minItems: 1
      items:
        type: object
        required: [task, fixes]
        properties:
          task: {type: string, minLength: 1}
          member: {type: string}
          fixes: {type: array, items: {type: integer, minimum: 1}}
  remarks: {type: string}
  message: {type: string, pattern: '\S'}
