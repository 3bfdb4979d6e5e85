# Publishes the binaries that Kubernetes does not, for macOS and Windows.
#
# A release's files cannot be in folders, but its tag may contain slashes. So each platform
# gets a release whose tag is the folder that kcmenv asks for, and this URL works as it is:
#
#   KCM_RELEASE_URL=https://github.com/OWNER/REPOSITORY/releases/download/kubernetes
name: Binaries

on:
  workflow_dispatch:
    inputs:
      version:
        description: The exact version of Kubernetes, such as 1.34.1
        required: true

permissions:
  contents: read

jobs:
  publish:
    strategy:
      fail-fast: false
      matrix:
        platform: [darwin/arm64, darwin/amd64, windows/amd64]
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: write
    env:
      VERSION: ${{ inputs.version }}
      PLATFORM: ${{ matrix.platform }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-go@v7
        with:
          go-version: stable
      - name: Build
        run: hack/build-mirror.sh "$RUNNER_TEMP/kubernetes" "$VERSION" "$PLATFORM"
      # This fails if the release exists, so a published file never changes.
      - name: Publish
        working-directory: ${{ runner.temp }}
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          tag=$(echo kubernetes/v*/bin/"$PLATFORM")
          gh release create "$tag" "$tag"/* --latest=false --target "$GITHUB_SHA" \
            --title "Kubernetes $VERSION for $PLATFORM" \
            --notes "Built from the unchanged k8s.io/kubernetes module, under its Apache 2.0 licence."
