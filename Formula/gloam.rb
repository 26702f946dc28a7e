# This repository is its own Homebrew tap, and the formula builds the tap's clone of it:
#
#   brew tap gloam/gloam URL_OR_CHECKOUT
#   brew install --HEAD gloam/gloam/gloam
class Gloam < Formula
  desc "Inference engine for the GLM mixture-of-experts models"
  license "MIT"
  head "file://#{File.dirname(__dir__)}", using: :git, branch: "main"

  depends_on "cmake" => :build
  depends_on "ninja" => :build
  depends_on "pkgconf" => :build
  depends_on "jansson"
  depends_on "jpeg-turbo"
  depends_on "libmicrohttpd"
  depends_on "libpng"
  depends_on "libsodium"
  depends_on macos: :ventura
  depends_on "openssl"
  depends_on "pcre2"
  depends_on "utf8proc"
  depends_on "webp"
  depends_on "xxhash"

  uses_from_macos "curl"
  uses_from_macos "libedit"

  def install
    # Without these, Homebrew removes the -march flag of each CPU kernel, and optimises for size.
    ENV.runtime_cpu_detection
    ENV.O3

    system "cmake", "-G", "Ninja", "-S", ".", "-B", "build", *std_cmake_args
    system "cmake", "--build", "build", "--target", "installed_files"
    system "cmake", "--install", "build"
  end

  test do
    greeting = shell_output("#{bin}/gloam run demo -p Hello! --reasoning off --temp 0 -n 3 </dev/null")
    assert_match "Hello", greeting
  end
end
