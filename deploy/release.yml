# Copy this to .github/workflows/ in the repository that has your slimcast.toml. It is explained in
# Slimcast's docs/reference/release.md.
name: Release the model

on:
  workflow_dispatch:
    inputs:
      label:
        description: The release's version, such as 1.4.2
        required: true
        type: string

permissions:
  contents: read

concurrency:
  group: slimcast-release
  cancel-in-progress: false

env:
  LABEL: ${{ inputs.label }}
  # For another S3 server than AWS's, add AWS_ENDPOINT_URL.
  AWS_DEFAULT_REGION: ${{ vars.AWS_DEFAULT_REGION }}

jobs:
  review:
    name: Pack and gate
    runs-on: ubuntu-latest
    outputs:
      release: ${{ steps.dry-run.outputs.release }}
    steps:
      - uses: actions/checkout@v6
        with:
          lfs: true
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install --requirement requirements.txt
      - id: dry-run
        run: |
          slimcast release slimcast.toml --label "$LABEL" --dry-run --json > "$RUNNER_TEMP/result.json"
          jq -r '"release=\(.release)"' "$RUNNER_TEMP/result.json" >> "$GITHUB_OUTPUT"
        env:
          AWS_ACCESS_KEY_ID: ${{ secrets.READER_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.READER_SECRET_ACCESS_KEY }}
          FLEET_SECRET: ${{ secrets.FLEET_SECRET }}
      - name: Show the verdicts
        if: ${{ !cancelled() }}
        run: |
          jq -r '.verdicts[] | "- \(if .passed then "Passed" else "**Failed**" end) against \(.against), for \(.target // "every device"): \(.reason)"' \
            "$RUNNER_TEMP/result.json" >> "$GITHUB_STEP_SUMMARY"
      - name: Keep the package and its reports
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: release
          path: releases/
          include-hidden-files: true # the lock file, so that there is always an artifact
          overwrite: true
          retention-days: 14

  publish:
    name: Publish and watch
    needs: review
    runs-on: ubuntu-latest
    environment: fleet # holds the signing key, and waits for its required reviewers
    steps:
      - uses: actions/checkout@v6
        with:
          lfs: true
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install --requirement requirements.txt
      - uses: actions/download-artifact@v7
        with:
          name: release
          path: releases/
      - run: slimcast release slimcast.toml --label "$LABEL" --reviewed "$REVIEWED"
        env:
          REVIEWED: ${{ needs.review.outputs.release }}
          RELEASE_KEY: ${{ secrets.RELEASE_KEY }}
          FLEET_SECRET: ${{ secrets.FLEET_SECRET }}
          AWS_ACCESS_KEY_ID: ${{ secrets.PUBLISHER_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.PUBLISHER_SECRET_ACCESS_KEY }}
