# A tag such as v1.2.3 drafts a release, once its packages have been tried in guests.
name: release
on:
  push:
    tags: ["v*"]
permissions: {}

jobs:
  build:
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    container:
      image: rust:1-bookworm
      # Making a guest's disk takes mounts.
      options: --privileged
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install the tools
        run: |
          git config --global --add safe.directory "$PWD"
          apt-get update
          apt-get install --yes python3-venv rpm
          rustup target add aarch64-unknown-linux-gnu
      - name: Check that the tag is the version
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: packaging/release
      - run: tests/guest/packages target/dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist

  draft:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --verify-tag --generate-notes ./*
        env:
          GH_TOKEN: ${{ github.token }}
