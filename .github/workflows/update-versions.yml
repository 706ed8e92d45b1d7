name: update-versions
on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:
permissions:
  contents: write
  pull-requests: write
jobs:
  update:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make update-versions
      - name: Open a pull request if the data has changed
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          git diff --quiet && exit
          git switch --create "update-versions-$GITHUB_RUN_ID"
          git -c user.name=github-actions -c user.email=github-actions@users.noreply.github.com \
            commit --all --message "Update the version data"
          git push origin HEAD
          gh pr create --fill
