name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      matrix:
        python: [cp311, cp312, cp313, cp314]
    steps:
      - uses: actions/checkout@v4
      - run: pipx run --spec 'cibuildwheel>=4,<5' cibuildwheel --only ${{ matrix.python }}-manylinux_x86_64
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: wheelhouse/*.whl
