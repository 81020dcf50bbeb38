name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Set this repository variable to where you get ckport, such as a git+https URL.
      - run: pip install "ckport[testing] @ ${CKPORT_URL:?set the repository variable CKPORT_URL}" ".[test]"
        env:
          CKPORT_URL: ${{ vars.CKPORT_URL }}
      - run: pytest
      - run: mypy
