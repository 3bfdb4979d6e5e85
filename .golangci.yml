version: "2"
linters:
  enable:
    - bodyclose
    - containedctx
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - forbidigo
    - gocritic
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    depguard:
      rules:
        frameworks:
          deny:
            - {pkg: github.com/onsi, desc: users choose their own test framework}
            - {pkg: github.com/stretchr, desc: users choose their own test framework}
    forbidigo:
      forbid:
        - pattern: ^(panic|os\.(Exit|Setenv|Unsetenv)|signal\.Notify\w*|\w+\.SetLogger)$
          msg: the library changes no global state, and never exits or panics
    nolintlint:
      # Whether a directive is used varies with the state of the linters' cache.
      allow-unused: true
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
      # Not anchored, since a cached result may carry the path of another clone.
      - {path: (_test\.go|cmd/kcmenv/|hack/|internal/testkit/), linters: [forbidigo]}
      # That suite is a module of its own, written the way that Ginkgo's users write.
      - {path: testdata/ginkgo/, linters: [depguard]}
      - {path: testdata/ginkgo/, text: dot-imports, linters: [revive]}
      # A drop-in has to honour envtest's deprecated fields.
      - {text: 'SA1019: .*\.(Args|SecurePort) is deprecated', linters: [staticcheck]}
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/kcmenv/envtest-kcm]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
