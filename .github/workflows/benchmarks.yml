name: Benchmarks

# Not pull_request_target: the pull request's code runs with no secret and a read-only token.
on:
  pull_request:
    paths: ["src/**", "benchmarks/**", ".github/workflows/benchmarks.yml"]

permissions: {}

concurrency:
  group: benchmarks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2 # the merge that GitHub has made, whose first parent is the base
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The two tables would spend most of the time in torch.compile. The rest take seconds a call.
      - run: make bench-compare BASE=HEAD^1 SKIP="$SKIP"
        env:
          SKIP: losses/compiled losses/reduce-overhead training/*Pong* training/*eager
      - if: ${{ !cancelled() && hashFiles('benchmarks/report.md') != '' }}
        run: cat benchmarks/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v5
        with:
          name: report
          path: benchmarks/report.md

  # It runs none of the pull request's code. A fork's token cannot comment, so a fork's report is
  # in the summary of the job above.
  comment:
    needs: compare
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: report
      - run: gh pr comment "$NUMBER" --body-file report.md --edit-last --create-if-none
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          NUMBER: ${{ github.event.pull_request.number }}
