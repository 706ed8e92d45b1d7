name: test
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
        pyinfra: ["pyinfra<4"]
        include:
          - python: "3.11"
            pyinfra: "pyinfra==3.10.*"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Allow the lab's user namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install
        env:
          PYINFRA: ${{ matrix.pyinfra }}
        run: |
          make .venv/bin/.installed
          .venv/bin/pip install --upgrade "$PYINFRA"
      - run: .ci/run
