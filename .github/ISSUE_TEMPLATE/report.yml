name: Report
description: A wrong result, an error, a slow call, or a first run on your GPU.
body:
  - type: textarea
    id: self-check
    attributes:
      label: The self-check's report
      description: >-
        Run `python -m jax_dcn --check` outside the clone, and paste all that it prints. If the
        package does not install, paste pip's output.
      render: text
    validations:
      required: true
  - type: textarea
    id: what-happened
    attributes:
      label: What happened
      description: >-
        If something went wrong, give a short program that shows it, with its shapes and dtypes,
        and say what you expected.
