@echo off
rem Makes .venv beside this file and installs saage into it. Safe to run again.
rem   setup_windows.bat saage ...   installs what users need, then runs saage
rem   setup_windows.bat pytest -q   installs everything, then runs that or any other command
rem   setup_windows.bat             installs everything
setlocal
set "SAAGE_ROOT=%~dp0"
set "VIRTUAL_ENV=%~dp0.venv"
set "SAAGE_PYTHON=%VIRTUAL_ENV%\Scripts\python.exe"
set "SAAGE_RECENT=import sys; sys.exit(sys.version_info < (3, 10))"
set "SAAGE_EXTRAS=dev"
set "SAAGE_STAMP=installed-from"
if /i "%~1"=="saage" set "SAAGE_EXTRAS=server,mcp"
if /i "%~1"=="saage" set "SAAGE_STAMP=light-install-from"
rem An editable install records this folder's path, so a checkout that has moved installs again.
set "SAAGE_WANTED=import os, pathlib, sys; root = pathlib.Path(os.environ['SAAGE_ROOT']); stamp = root / '.venv' / sys.argv[1]; wanted = os.fsencode(root) + (root / 'pyproject.toml').read_bytes()"
set "PYTHONHOME="

call :is_current installed-from
if %errorlevel% neq 0 call :is_current %SAAGE_STAMP%
if %errorlevel% neq 0 goto install
if [%1]==[] goto doctor
goto run

:install
pushd "%SAAGE_ROOT%"
call :install_here 1>&2
set "SAAGE_FAILED=%errorlevel%"
popd
if not "%SAAGE_FAILED%"=="0" exit /b 1

:doctor
"%SAAGE_PYTHON%" -m saage doctor 1>&2 <nul
if not [%1]==[] goto run
echo setup: ready. To use it in this shell: "%VIRTUAL_ENV%\Scripts\activate" 1>&2
exit /b 0

:run
set "PATH=%VIRTUAL_ENV%\Scripts;%PATH%"
%*
exit /b %errorlevel%

:is_current
"%SAAGE_PYTHON%" -c "%SAAGE_WANTED%; sys.exit(stamp.read_bytes() != wanted)" %1 >nul 2>&1
exit /b %errorlevel%

:install_here
set "SAAGE_UV="
uv --version >nul 2>&1
if %errorlevel% equ 0 set "SAAGE_UV=1"
if not exist .venv call :make_venv
if not exist .venv exit /b 1
"%SAAGE_PYTHON%" -c "%SAAGE_RECENT%" >nul 2>&1
if %errorlevel% neq 0 goto broken_venv
echo setup: installing saage into "%VIRTUAL_ENV%"
if exist .venv\installed-from del .venv\installed-from
call :is_current light-install-from
if %errorlevel% neq 0 if exist .venv\light-install-from del .venv\light-install-from
if defined SAAGE_UV goto install_with_uv
"%SAAGE_PYTHON%" -m pip --version >nul 2>&1
if %errorlevel% neq 0 "%SAAGE_PYTHON%" -m ensurepip
rem The demo flow runs pytest.
"%SAAGE_PYTHON%" -m pip install --quiet --disable-pip-version-check --no-compile -e ".[%SAAGE_EXTRAS%]" pytest
goto installed
:install_with_uv
uv pip install --quiet --python "%SAAGE_PYTHON%" pip -e ".[%SAAGE_EXTRAS%]" pytest
:installed
if %errorlevel% neq 0 goto install_failed
rem Python compiles a module on first use. That is too late for tests, which have time limits,
rem and with this variable set it would do so on every use.
set "SAAGE_COMPILE=%PYTHONDONTWRITEBYTECODE%"
if "%SAAGE_EXTRAS%"=="dev" set "SAAGE_COMPILE=1"
if defined SAAGE_COMPILE "%SAAGE_PYTHON%" -W ignore -m compileall -qq -j 0 -x "site-packages.*[^a-z]tests[^a-z]" .venv\Lib
"%SAAGE_PYTHON%" -c "%SAAGE_WANTED%; stamp.write_bytes(wanted)" %SAAGE_STAMP%
exit /b %errorlevel%

:make_venv
if defined SAAGE_UV goto venv_with_uv
set "SAAGE_BASE=py -3"
%SAAGE_BASE% -c "%SAAGE_RECENT%" >nul 2>&1
if %errorlevel% neq 0 set "SAAGE_BASE=python"
%SAAGE_BASE% -c "%SAAGE_RECENT%" >nul 2>&1
if %errorlevel% neq 0 goto old_python
%SAAGE_BASE% -c "import ensurepip, venv" >nul 2>&1
if %errorlevel% neq 0 goto no_venv_module
%SAAGE_BASE% -m venv .venv
exit /b %errorlevel%
:venv_with_uv
uv venv --quiet --no-project --python ">=3.10" .venv
exit /b %errorlevel%

:old_python
echo setup: saage needs Python 3.10 or later. Install it, or uv, and run this again.
exit /b 1
:no_venv_module
echo setup: this Python has no venv module, or no ensurepip. Install a full Python, or uv.
exit /b 1
:broken_venv
echo setup: "%VIRTUAL_ENV%" has no working Python 3.10 or later. Remove that folder, and run this again.
exit /b 1
:install_failed
echo setup: the install failed. Fix the error above, and run this again.
exit /b 1
