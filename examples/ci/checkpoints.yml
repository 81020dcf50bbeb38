# Copy this to .github/workflows/, and ckport.toml to the root of the repository.
# A push to main migrates what is out of date. Each night, a check fails if anything is.
name: checkpoints
on:
  push:
    branches: [main]
  schedule:
    - cron: "0 3 * * *"
permissions:
  contents: read
jobs:
  migrate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Set this repository variable to where you get ckport, such as a git+https URL.
      - run: pip install "ckport[s3] @ ${CKPORT_URL:?set the repository variable CKPORT_URL}"
        env:
          CKPORT_URL: ${{ vars.CKPORT_URL }}
      # The table of results appears on the run's summary page.
      - run: ckport migrate --jobs 4 --junit ckport.xml ${{ github.event_name == 'schedule' && '--check' || '' }}
        env:
          CHECKPOINT_BUCKET: ${{ vars.CHECKPOINT_BUCKET }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ckport-report
          path: ckport.xml
